import numpy as np
import pytest
from PIL import Image

import pipeline
from pipeline.accuracy.photos import read_photo
from pipeline.config.schema import Images
from tests.harness import ROOT, dynamic, noise, one_op


def samples(folder, data=None, shape=("n", 3, 8, 8), **verify):
    model = one_op("gelu", [noise((1,))], shapes={"x0": shape}, extra=dynamic(n=(1, 2, 40)))
    return pipeline.validate(model.write(folder, verify={"data": data, **verify})).samples()


@pytest.mark.parametrize("data", [None, "data.npz", str(ROOT / "configs/photos")])
def test_every_slot_gets_a_different_sample(tmp_path, data):
    np.savez(tmp_path / "data.npz", x0=noise((2, 3, 8, 8)))
    batch = samples(tmp_path, data).draw({"n": 40})["x0"]
    assert batch.shape == (40, 3, 8, 8) and len({row.tobytes() for row in batch}) == 40


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": noise((2, 3, 8, 8))}, "has no array 'x0'"),
        ({"x0": noise((2, 8, 8, 3))}, r"is \[2, 8, 8, 3\], but the input is \[n, 3, 8, 8\]"),
        ({"x0": np.zeros((2, 3, 8, 8), "uint8")}, "is uint8"),
        ({"x0": np.full((2, 3, 8, 8), np.nan)}, "holds NaN"),
    ],
)
def test_data_that_does_not_fit_is_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(pipeline.InputError, match=message):
        samples(tmp_path, "data.npz").draw({"n": 1})


def test_photos_as_cameras_and_editors_save_them(tmp_path):
    grey = np.arange(48, dtype="uint8").reshape(6, 8) * 5
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    Image.fromarray(grey).save(tmp_path / "grey.png")
    Image.fromarray(grey).convert("RGBA").save(tmp_path / "rgba.png")
    Image.fromarray(grey.astype("uint16") * 257).save(tmp_path / "deep.png")
    Image.fromarray(np.rot90(grey)).save(tmp_path / "turned.png", exif=exif)
    for path in tmp_path.iterdir():
        np.testing.assert_allclose(read_photo(path, (3, 6, 8), Images()), np.stack([grey / 255] * 3), atol=1e-6)
    (tmp_path / "broken.jpg").write_text("not a photo")
    with pytest.raises(pipeline.InputError, match=r"broken\.jpg"):
        read_photo(tmp_path / "broken.jpg", (3, 6, 8), Images())


@pytest.mark.parametrize(
    ("dtype", "white"), [("float32", 1), ("float32", 255), ("int32", 255), ("int32", 65535), ("int32", 2**31 - 1)]
)
def test_float_and_32_bit_tiffs_keep_their_greys(tmp_path, dtype, white):
    grey = np.arange(48).reshape(6, 8) * 5 / 255
    Image.fromarray((grey * white + (dtype == "int32") / 2).astype(dtype)).save(tmp_path / "deep.tiff")
    np.testing.assert_allclose(read_photo(tmp_path / "deep.tiff", (1, 6, 8), Images())[0], grey, atol=1e-6)


@pytest.mark.parametrize("values", [[-3, 3], [0, 4], [0, np.nan]])
def test_a_tiff_with_no_clear_white_is_refused(tmp_path, values):
    Image.fromarray(np.array([values], "float32")).save(tmp_path / "odd.tiff")
    with pytest.raises(pipeline.InputError, match=r"odd\.tiff: its values run from"):
        read_photo(tmp_path / "odd.tiff", (1, 1, 2), Images())


def paint(folder, grey, count):
    folder.mkdir(parents=True)
    for index in range(count):
        Image.new("RGB", (8, 8), (grey, grey // 2, 0)).save(folder / f"{index}.png")


def test_every_class_folder_is_seen_linked_ones_too(tmp_path):
    paint(tmp_path / "photos/a", 10, 30)
    paint(tmp_path / "photos/b", 20, 2)
    paint(tmp_path / "elsewhere", 30, 1)
    (tmp_path / "photos/c").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "photos/a/loop").symlink_to(tmp_path / "photos")
    found = samples(tmp_path, "photos", max_samples=3)
    assert len(found.photos) == 33
    assert sorted((found.draw({"n": 3})["x0"][:, 0, 0, 0] * 255).round()) == [10, 20, 30] and not found.unused()


def test_rows_come_from_all_over_an_archive(tmp_path):
    np.savez_compressed(tmp_path / "data.npz", x0=np.arange(1000, dtype="float32")[:, None])
    rows = samples(tmp_path, "data.npz", ("n", 1), max_samples=40).draw({"n": 40})["x0"]
    assert set(rows.ravel() // 250) == {0, 1, 2, 3} and len(np.unique(rows)) == 40


def test_a_channels_last_input_takes_photos(tmp_path):
    first, last = (
        samples(tmp_path, str(ROOT / "configs/photos"), shape).draw({"n": 8})["x0"]
        for shape in [("n", 3, 6, 8), ("n", 6, 8, 3)]
    )
    np.testing.assert_array_equal(last, first.transpose(0, 2, 3, 1))


def test_verification_falls_back_on_the_calibration_data(tmp_path):
    path = one_op("gelu", [noise((2, 3, 8, 8))]).write(tmp_path, calibration={"data": str(ROOT / "configs/photos")})
    assert len(pipeline.validate(path).samples().photos) == 6
