import gc
import shutil
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from cuda.bindings import driver as cu

import pipeline
from pipeline.backends import tuning
from pipeline.backends.selection import BACKENDS
from pipeline.runtime.engine import HITS_TO_CAPTURE, UnverifiedWarning
from pipeline.runtime.gpu import ResultPool, get_gpu, ok, result_pool
from pipeline.runtime.memory import padded
from pipeline.stages.build import start_engine
from tests.harness import cli, dynamic, error_of, needs_rtx, noise, one_op
from tests.swin import small_swin

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("swin")
    path, forward = small_swin(folder)
    return pipeline.build(path, {"backend": "cuda"}, folder / "bundle"), forward


@pytest.fixture(scope="module")
def engine(built):
    with warnings.catch_warnings(action="error"):
        return pipeline.load(built[0])


def images(batch, seed=0):
    return noise((batch, 3, 56, 56), seed=seed)


def relu_engine(folder, rows):
    """Returns an engine for float32 inputs of up to `rows` rows of 1,024."""
    model = one_op("relu", [noise((1, 1024))], shapes={"x0": ["n", 1024]}, extra=dynamic(n=(1, 1, rows)))
    return start_engine(pipeline.compile(model.write(folder, backend="cuda", builder={"tune": False})))


def test_one_bundle_serves_every_batch_in_any_order(built, engine):
    for batch in (2, 1, 9, 2, 5, 1):
        assert error_of(engine(image=images(batch))["logits"], built[1](images(batch))) < 5e-3


@pytest.mark.parametrize(
    ("overrides", "limit"),
    [
        ({"precision": "fp32"}, 1e-5),
        ({"precision": "bf16"}, 3e-2),
        ({"precision": "int8"}, 4e-2),
        ({"precision": "fp8"}, 0.1),
        ({"precision": "int8", "builder.portable": True}, 4e-2),
        ({"builder.portable": True}, 5e-3),
        ({"builder.fuse": False}, 5e-3),
    ],
)
def test_other_builds_agree_with_timm(tmp_path, overrides, limit):
    path, forward = small_swin(tmp_path)
    engine = pipeline.load(pipeline.verify(path, {"backend": "cuda", **overrides}, tmp_path / "bundle"))
    assert error_of(engine(image=images(4))["logits"], forward(images(4))) < limit


def test_a_moved_bundle_runs_in_a_fresh_process(built, tmp_path):
    shutil.copytree(built[0], tmp_path / "moved")
    np.savez(tmp_path / "in.npz", image=images(7))
    done = cli(
        "run", "moved", "--input", "in.npz", "--output", "out.npz", cwd=tmp_path, TRT_PIPELINE_CACHE=str(tmp_path)
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert error_of(np.load(tmp_path / "out.npz")["logits"], built[1](images(7))) < 5e-3


def test_cuda_arrays_in_give_cuda_arrays_out(engine):
    batches = [images(3, seed) for seed in range(4)]
    x, results = torch.empty(3, 3, 56, 56, device="cuda"), []
    with torch.cuda.stream(torch.cuda.Stream()):
        for batch in batches:  # each call's input is overwritten, and its result must outlive the next
            results.append(engine(image=x.copy_(torch.from_numpy(batch)))["logits"])
        tensors = [torch.from_dlpack(result) for result in results]
        assert tensors[0].is_cuda and tensors[0].data_ptr() == results[0].pointer
        for batch, tensor, result in zip(batches, tensors, results, strict=True):
            np.testing.assert_array_equal(tensor.cpu(), engine(image=batch)["logits"])
            np.testing.assert_array_equal(tensor.cpu(), result.numpy())


def test_inputs_at_recurring_and_new_addresses_on_two_streams(engine):
    batches = [images(4, seed) for seed in range(5)]
    expected, on_gpu = [engine(image=x)["logits"] for x in batches], [torch.from_numpy(x).cuda() for x in batches]
    room, size = torch.empty(8, batches[0].size + 64, device="cuda"), batches[0].size
    places = [room[i, i % 4 // 3 :][:size].view(batches[0].shape) for i in range(8)]  # two of them out of line
    streams, results = [torch.cuda.Stream(), torch.cuda.Stream()], []
    torch.cuda.synchronize()
    for call in range(80):
        with torch.cuda.stream(streams[call % 2]):
            results.append(engine(image=places[call % 8].copy_(on_gpu[call % 5]))["logits"])
            places[call % 8].fill_(np.nan)
    for call, result in enumerate(results):
        np.testing.assert_array_equal(result.numpy(), expected[call % 5])


def test_non_contiguous_inputs(engine):
    x = images(4)
    expected = engine(image=x[::2].copy())["logits"]
    np.testing.assert_array_equal(engine(image=np.asfortranarray(x)[::2])["logits"], expected)
    strided = torch.from_numpy(x).cuda().to(memory_format=torch.channels_last)[::2]
    np.testing.assert_array_equal(engine(image=strided)["logits"].numpy(), expected)


def test_a_lazily_negated_view_is_read_with_its_sign(tmp_path):
    engine, x = relu_engine(tmp_path, 4), noise((4, 1024))
    on_gpu = torch.from_numpy(x).cuda()
    for _ in range(2 * HITS_TO_CAPTURE):  # by the end, there is a graph that reads this address in place
        np.testing.assert_array_equal(engine(x0=torch._neg_view(on_gpu))["y"].numpy(), (-x).clip(0))
        np.testing.assert_array_equal(engine(x0=on_gpu)["y"].numpy(), x.clip(0))
    np.testing.assert_array_equal(engine(x0=torch.complex(on_gpu, on_gpu).conj().imag)["y"].numpy(), (-x).clip(0))
    np.testing.assert_array_equal(engine(x0=torch._neg_view(on_gpu.cpu()))["y"], (-x).clip(0))


@pytest.mark.parametrize("view", [np.s_[::-1], np.s_[:, ::-1], np.s_[::-2, ::-1]])
def test_a_reversed_cupy_view(tmp_path, view):
    cupy, x = pytest.importorskip("cupy"), noise((4, 1024))
    result = relu_engine(tmp_path, 4)(x0=cupy.asarray(x)[view])["y"]
    np.testing.assert_array_equal(cupy.from_dlpack(result).get(), x[view].clip(0))


@pytest.mark.parametrize(("rows", "calls"), [(1, 3 * ResultPool.MAX_DROPPED), (8192, 12)])
@pytest.mark.parametrize("own_stream", [False, True])
def test_a_dropped_result_lasts_until_a_second_stream_has_read_it(tmp_path, rows, calls, own_stream):
    engine, reader = relu_engine(tmp_path, rows), torch.cuda.Stream()
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        first, later, read = (torch.full((rows, 1024), value, device="cuda") for value in (1.0, 2.0, 0.0))
        for _ in range(3):
            result = torch.from_dlpack(engine(x0=first)["y"])
            reader.wait_stream(torch.cuda.current_stream())
            result.record_stream(reader)
            with torch.cuda.stream(reader):
                torch.cuda._sleep(500_000_000)
                read.copy_(result)
            del result
            for _ in range(calls):
                engine(x0=later)
            reader.synchronize()
            assert (read == 1).all()


@pytest.mark.parametrize("engines", [1, 4])
def test_threads_on_their_own_streams_with_growing_batches(tmp_path, engines):
    shared = [relu_engine(tmp_path, 4000) for _ in range(engines)]

    def work(thread):
        with torch.cuda.stream(torch.cuda.Stream()):
            for rows in range(1 + thread, 4000, 20):
                x = torch.randn(rows, 1024, device="cuda")
                assert torch.equal(torch.from_dlpack(shared[thread % engines](x0=x)["y"]), x.relu())

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


@pytest.mark.parametrize("other_thread", [True, False])
def test_an_engines_whole_life_leaves_a_pytorch_capture_valid(built, other_thread):
    batches = [images(batch) for batch in (1, 4, 9)]
    tensors, stream = [torch.from_numpy(x).cuda() for x in batches], torch.cuda.Stream()

    def life():
        engine = pipeline.load(built[0])
        with torch.cuda.stream(stream):
            for x, tensor in zip(batches, tensors, strict=True):
                expected = engine(image=x)["logits"]
                for _ in range(ResultPool.MAX_DROPPED):
                    torch.from_dlpack(engine(image=tensor)["logits"])
                np.testing.assert_array_equal(engine(image=tensor)["logits"].numpy(), expected)
        del engine
        gc.collect()

    count, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), ThreadPoolExecutor(1) as pool:
        count += 1
        pool.submit(life).result() if other_thread else life()
        count += 2
    graph.replay()
    assert count.item() == 3
    default = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
    assert ok(cu.cuThreadExchangeStreamCaptureMode(default)) == default


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, "'image' is missing"),
        ({"imgae": images(1)}, "did you mean 'image'"),
        ({"image": images(1).astype("float64")}, "must be float32, but is float64"),
        ({"image": images(10)}, "batch from 1 to 9"),
        ({"image": images(1)[:, :2]}, r"but is \[1, 2, 56, 56\]"),
    ],
)
def test_a_bad_call_is_refused(engine, inputs, message):
    with pytest.raises(pipeline.InputError, match=message):
        engine(**inputs)


def test_threads_share_an_engine(built):
    engine = pipeline.load(built[0])
    expected = {batch: built[1](images(batch)) for batch in range(1, 10)}
    with ThreadPoolExecutor(4) as pool:
        errors = pool.map(
            lambda i: error_of(engine(image=images(i % 9 + 1))["logits"], expected[i % 9 + 1]), range(200)
        )
        assert max(errors) < 5e-3


def test_an_unverified_bundle_warns(tmp_path):
    bundle = pipeline.build(small_swin(tmp_path)[0], {"backend": "cuda"}, tmp_path / "bundle", check=False)
    with pytest.warns(UnverifiedWarning, match="has not been verified"):
        pipeline.load(bundle)


def test_the_profile_times_each_op_under_its_name(built):
    profile = built[0].report.profile
    assert [shape.batch for shape in profile.shapes] == [1, 3, 9]
    assert all(0 < shape.median_ms <= shape.p99_ms and shape.device_memory_bytes for shape in profile.shapes)
    assert all(op.ms > op.memory_floor_ms > 0 for op in profile.ops)
    named = {op.name for op in built[0].manifest.ops if op.op != "cast"}
    assert {name for op in profile.ops for name in op.covers} == named


@pytest.mark.large
def test_100_000_calls_from_four_threads_are_right_and_leak_nothing(built):
    engine, arrays = pipeline.load(built[0]), [images(batch) for batch in range(1, 10)]
    tensors, expected = [torch.from_numpy(x).cuda() for x in arrays], [engine(image=x)["logits"] for x in arrays]
    assert all(error_of(found, built[1](x)) < 5e-3 for found, x in zip(expected, arrays, strict=True))

    def work(calls, thread):
        for call in range(calls):
            which = (call * 4 + thread) % 9
            found = engine(image=tensors[which])["logits"].numpy() if thread else engine(image=arrays[which])["logits"]
            assert np.array_equal(found, expected[which])

    def held_after(calls, threads):
        list(threads.map(work, [calls // 4] * 4, range(4)))
        torch.cuda.synchronize()
        used = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_USED_MEM_CURRENT
        pool = int(ok(cu.cuMemPoolGetAttribute(result_pool(engine.gpu).handle, used)))
        return pool, torch.cuda.mem_get_info()[0], int(Path("/proc/self/statm").read_text().split()[1]) * 4096

    with ThreadPoolExecutor(4) as threads:
        (pool, free, host), later = held_after(2000, threads), held_after(100_000, threads)
    set_aside = ResultPool.MAX_DROPPED * padded(expected[-1].nbytes)
    assert later[0] <= pool + set_aside and later[1] >= free - (2 << 20) and later[2] <= host + (4 << 20)


def test_running_out_of_memory_is_a_clear_error_and_the_engine_goes_on(tmp_path):
    column, row = noise((4, 1)), noise((1, 4))
    model = one_op("add", [column, row], shapes={"x0": ["n", 1], "x1": [1, "n"]}, extra=dynamic(n=(1, 4, 2_000_000)))
    engine = start_engine(pipeline.compile(model.write(tmp_path, backend="cuda", builder={"tune": False})))
    with pytest.raises(pipeline.MachineError, match="out of memory"):
        engine(x0=noise((2_000_000, 1)), x1=noise((1, 2_000_000)))
    np.testing.assert_array_equal(engine(x0=column, x1=row)["y"], column + row)


def test_tactics_are_timed_at_min_opt_and_max_and_at_doublings_of_the_batch(built):
    tuned = built[0].plan.tuned
    assert [entry.dims["batch"] for entry in tuned if not entry.up_to] == [1, 3, 9, 2, 4, 8]
    assert {name for entry in tuned for name in entry.tactics} <= {op.name for op in built[0].manifest.ops}


@pytest.mark.parametrize(("ratio", "kept"), [(0.9, True), (1.0, False)])
def test_a_tactic_that_wins_alone_must_speed_up_the_network(engine, tmp_path, monkeypatch, ratio, kept):
    timed = tuning._time_ratio
    monkeypatch.setattr(tuning, "is_busy", lambda _: False)
    monkeypatch.setenv("TRT_PIPELINE_CACHE", str(tmp_path))
    monkeypatch.setattr(tuning, "_fastest", lambda *_: 1)  # cuBLASLt, which needs more workspace
    monkeypatch.setattr(tuning, "_time_ratio", lambda *arguments: timed(*arguments) and ratio)
    chosen = tuning.tune(engine, {"image": images(2)})
    assert bool(chosen) == kept and "default" not in chosen.values()
    monkeypatch.delattr(tuning, "_fastest")  # the second time, the choices come from the cache
    assert tuning.tune(engine, {"image": images(2)}) == chosen


def test_large_host_arrays_and_one_engines_results_as_anothers_inputs(tmp_path):
    x = noise((7, 300_001))
    engine = pipeline.load(pipeline.verify(one_op("relu", [x]).write(tmp_path, backend="cuda"), out=tmp_path / "out"))
    for array in (x, np.asfortranarray(x)):
        np.testing.assert_array_equal(engine(x0=array)["y"], x.clip(0))
    np.testing.assert_array_equal(engine(x0=engine(x0=torch.from_numpy(x).cuda())["y"])["y"].numpy(), x.clip(0))


@needs_rtx
def test_a_tensorrt_rtx_engine_runs(tmp_path):
    if reason := BACKENDS["tensorrt-rtx"].cannot_run(get_gpu()):
        pytest.skip(reason)
    path, forward = small_swin(tmp_path)
    engine = pipeline.load(pipeline.build(path, {"backend": "tensorrt-rtx", "impl": "native"}, tmp_path / "bundle"))
    for batch in (1, 9, 4):
        assert error_of(engine(image=images(batch))["logits"], forward(images(batch))) < 1e-2


def test_an_engine_and_its_results_can_be_collected_from_a_cycle(built):
    cycle = [pipeline.load(built[0])]
    cycle += [cycle[0](image=torch.from_numpy(images(2)).cuda()), cycle]
    stream = weakref.ref(cycle[0]._stream)
    del cycle
    gc.collect()
    assert stream() is None
    assert error_of(pipeline.load(built[0])(image=images(2))["logits"], built[1](images(2))) < 5e-3
