import numpy as np
import pytest
import torch
from torchvision.ops import box_convert, nms

import pipeline
from tests.harness import dynamic, forms, noise, one_op


def detections(batch, classes, count, precision="fp32", crowding=1.0):
    """Returns centres and sizes, and scores."""
    centres, sizes = noise((batch, count, 2), scale=count**0.5 / crowding / 4), np.exp(noise((batch, count, 2), seed=1))
    return np.concatenate([centres, sizes], axis=2), noise((batch, classes, count), precision, seed=2)


def corners(boxes):
    return box_convert(torch.from_numpy(boxes), "cxcywh", "xyxy").numpy()


def expected(boxes, scores, most, iou, threshold):
    rows = []
    for image, label in np.ndindex(scores.shape[:2]):
        row = scores[image, label].astype("float32")
        order = np.argsort(-row, kind="stable")
        order = order[row[order] > threshold]
        ranks = -torch.arange(len(order), dtype=torch.float32)  # which settle ties as ONNX does
        kept = order[nms(torch.from_numpy(boxes[image, order]), ranks, iou).numpy()]
        rows += [(image, label, box) for box in kept[:most]]
    return np.array(rows, "int64").reshape(-1, 3)


def check(form, boxes, scores, most, iou=0.5, threshold=None, given=None, attrs=None, **more):
    """`given` holds the boxes as the op gets them, if that is not as corners in order."""
    attrs = {"max_output_boxes_per_class": most, "iou_threshold": iou, "score_threshold": threshold} | (attrs or {})
    attrs = {key: value for key, value in attrs.items() if value is not None}
    model = one_op("NonMaxSuppression", [boxes if given is None else given, scores], attrs, **more)
    wanted = expected(boxes, scores, most, iou, -np.inf if threshold is None else threshold)
    for misaligned in (False, True) if form == "plugin" else (False,):
        ((rows, (count,)),) = model.results(form, misaligned)
        assert len(rows) == scores[..., :most].size and not rows[count:].any()
        np.testing.assert_array_equal(rows[:count], wanted)


@forms
@pytest.mark.parametrize(
    ("shape", "most", "iou", "threshold"),
    [
        ((1, 1, 1), 5, 0.5, None),
        ((2, 3, 64), 10, 0.5, None),
        ((1, 2, 65), 2**63 - 1, 0.0, None),
        ((2, 2, 300), 70, 0.3, -0.5),
        ((3, 2, 500), 300, 0.5, 2.7),
        ((2, 2, 100), 100, 1.0, 99),
        ((1, 1, 4200), 4200, 0.2, None),
        ((3, 700, 5), 2, 0.1, 0),
    ],
)
def test_agrees_with_torchvision(form, shape, most, iou, threshold):
    boxes, scores = detections(*shape)
    check(form, corners(boxes), scores, most, iou, threshold)


@forms
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_tied_scores_and_dynamic_shapes(form, precision):
    boxes, scores = detections(2, 3, 900, precision, crowding=3)
    shapes, extra = {"x0": ["n", "m", 4], "x1": ["n", 3, "m"]}, dynamic(n=(1, 2, 4), m=(1, 50, 1000))
    check(form, corners(boxes), scores, 100, precision=precision, shapes=shapes, extra=extra)


@forms
def test_centres_and_flipped_corners(form):
    boxes, scores = detections(1, 2, 200)
    check(form, corners(boxes), scores, 200, given=boxes, attrs={"center_point_box": 1})
    check(form, corners(boxes), scores, 200, given=corners(boxes)[..., [2, 1, 0, 3]])


@forms
def test_nan_scores_are_never_kept_and_empty_boxes_suppress_nothing(form):
    boxes, scores = detections(1, 1, 100, crowding=5)
    boxes[:, ::4], scores[..., ::7] = 0, np.nan
    check(form, corners(boxes), scores, 100)


@forms
def test_the_limit_and_the_thresholds_can_be_inputs(form):
    boxes, scores = detections(2, 2, 90, crowding=2)
    settings = [np.array([7]), np.array([0.2], "float32"), np.array([0.1], "float32")]
    ((rows, (count,)),) = one_op("NonMaxSuppression", [corners(boxes), scores, *settings]).results(form)
    np.testing.assert_array_equal(rows[:count], expected(corners(boxes), scores, 7, 0.2, 0.1))


@pytest.mark.parametrize(
    ("boxes", "iou", "message"), [((1, 8, 4), 0.5, r"boxes must be \[1, 9, 4\]"), ((1, 9, 4), 1.5, "from 0 to 1")]
)
def test_mistakes_are_refused(tmp_path, boxes, iou, message):
    attrs = {"max_output_boxes_per_class": 3, "iou_threshold": iou}
    with pytest.raises(pipeline.ConfigError, match=message):
        pipeline.validate(one_op("NonMaxSuppression", [noise(boxes), noise((1, 2, 9))], attrs).write(tmp_path))
