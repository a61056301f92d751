"""TopK, CumSum, the scatters, NonZero and NonMaxSuppression, each beside PyTorch or torchvision."""

import torch
from torchvision.ops import batched_nms, nms

from benchmarks.measure import repeated_timer, stream_timer
from benchmarks.ops import Setup, case_of, random_values

IOU = 0.5


def top_k(shape: tuple[int, ...], k: int, axis: int = -1) -> Setup:
    x = random_values(*shape)
    expected = [result.narrow(axis, 0, k) for result in x.sort(dim=axis, descending=True, stable=True)]
    return Setup(
        "TopK", {"K": [k], "axis": axis}, [x], expected, 0, {"PyTorch": repeated_timer(lambda: x.topk(k, axis))}
    )


def cumsum(shape: tuple[int, ...], axis: int) -> Setup:
    x = random_values(*shape, dtype=torch.float32)
    peers = {"PyTorch": repeated_timer(lambda: x.cumsum(axis))}
    return Setup("CumSum", {"axis": axis}, [x], [x.double().cumsum(axis)], 1e-4, peers)


def scatter_add(shape: tuple[int, int], rows: int) -> Setup:
    """Adds `rows` rows to random ones of the data, as a graph network sums its messages."""
    data, updates = random_values(*shape), random_values(rows, shape[1])
    indices = torch.randint(shape[0], (rows, 1), device="cuda").expand(-1, shape[1]).contiguous()
    expected = data.double().scatter_add(0, indices, updates.double())
    peers = {"PyTorch": repeated_timer(lambda: data.scatter_add(0, indices, updates))}
    return Setup("ScatterElements", {"reduction": "add"}, [data, indices, updates], [expected], 1e-3, peers)


def scatter_rows(shape: tuple[int, int], rows: int) -> Setup:
    data, updates, indices = (
        random_values(*shape),
        random_values(rows, shape[1]),
        torch.randperm(shape[0], device="cuda")[:rows],
    )
    peers = {"PyTorch": repeated_timer(lambda: data.index_copy(0, indices, updates))}
    return Setup("ScatterND", {}, [data, indices[:, None], updates], [data.index_copy(0, indices, updates)], 0, peers)


def non_zero(shape: tuple[int, ...], share: float) -> Setup:
    """PyTorch waits for the count on the host, so it cannot be timed as a graph. The engine is timed before it does."""
    x = (torch.rand(shape, device="cuda") < share).half()
    return Setup("NonZero", {}, [x], [x.nonzero().T], 0, {"PyTorch": stream_timer(x.nonzero)})


def non_max_suppression(batch: int, classes: int, count: int, most: int, share: float) -> Setup:
    """`share` of the scores pass the threshold. torchvision takes the classes and the images as categories."""
    corner, size = (torch.rand(batch, count, 2, device="cuda") * scale for scale in (640, 120))
    boxes, threshold = torch.cat([corner, corner + size + 8], dim=2), (1 - share) * count - 0.5
    scores = torch.rand(batch, classes, count, device="cuda").argsort().float()
    rows, on_host = [], boxes.cpu()
    for group, row in enumerate(scores.flatten(0, 1).cpu()):
        (passing,), (image, label) = torch.where(row > threshold), divmod(group, classes)
        rows += [
            (image, label, box) for box in passing[nms(on_host[image, passing], row[passing], IOU)[:most]].tolist()
        ]

    def peer() -> torch.Tensor:
        images, labels, indices = torch.where(scores > threshold)
        return batched_nms(boxes[images, indices], scores[images, labels, indices], images * classes + labels, IOU)

    attrs = {"max_output_boxes_per_class": most, "iou_threshold": IOU, "score_threshold": threshold}
    expected = torch.tensor(rows, device="cuda")
    return Setup("NonMaxSuppression", attrs, [boxes, scores], [expected], 0, {"torchvision": stream_timer(peer)})


CASES = [
    case_of("32x1000,k5", top_k, (32, 1000), 5),
    case_of("8x24000,k300", top_k, (8, 24_000), 300),
    case_of("1x672000,k300", top_k, (1, 672_000), 300),
    case_of("200000x8,k2", top_k, (200_000, 8), 2),
    case_of("4x50000,k50000", top_k, (4, 50_000), 50_000),
    case_of("8x80x8400,axis1,k3", top_k, (8, 80, 8400), 3, 1),
    case_of("4096x2048", cumsum, (4096, 2048), 1),
    case_of("8x200x300,axis1", cumsum, (8, 200, 300), 1),
    case_of("16000000", cumsum, (16_000_000,), 0),
    case_of("100000x3,axis0", cumsum, (100_000, 3), 0),
    case_of("10000x128,from-100000", scatter_add, (10_000, 128), 100_000),
    case_of("4x64,from-1000", scatter_add, (4, 64), 1000),
    case_of("20000x768,5000-rows", scatter_rows, (20_000, 768), 5000),
    case_of("2000000x2,100-rows", scatter_rows, (2_000_000, 2), 100),
    case_of("8400,sparse", non_zero, (8400,), 0.02),
    case_of("8x512x512,half", non_zero, (8, 512, 512), 0.5),
    case_of("1x80x8400,sparse", non_max_suppression, 1, 80, 8400, 100, 0.001),
    case_of("8x80x8400,sparse", non_max_suppression, 8, 80, 8400, 100, 0.001),
    case_of("1x1x1000,all", non_max_suppression, 1, 1, 1000, 1000, 1),
    case_of("1x1x10000,all", non_max_suppression, 1, 1, 10_000, 10_000, 1),
]
