import numpy as np
import pytest
from PIL import Image

import pipeline
from pipeline.checks.photos import read_photo
from pipeline.config.schema import Images
from tests.harness import ROOT, dynamic, noise, one_op


def samples(folder, data=None, shape=("n", 3, 8, 8)):
    model = one_op("gelu", [noise((1,))], shapes={"x0": shape}, extra=dynamic(n=(1, 2, 40)))
    return pipeline.validate(model.write(folder, verify={"data": data})).samples()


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
