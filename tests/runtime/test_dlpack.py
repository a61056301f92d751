import gc
import weakref

import numpy as np
import torch

from pipeline.runtime import dlpack


def test_a_view_reads_type_shape_and_strides():
    x = torch.zeros(4, 1, 6, dtype=torch.bfloat16)
    view = dlpack.view(x[1:].__dlpack__())
    assert (view.pointer, view.dtype, view.shape, view.strides) == (x[1:].data_ptr(), "bfloat16", (3, 1, 6), None)
    assert dlpack.view(x[:, 0].T.__dlpack__()).strides == [1, 6]


def test_a_capsule_keeps_its_owner_alive_until_the_reader_is_done():
    owner = np.arange(6, dtype="float16")
    alive = weakref.ref(owner)
    tensor = torch.from_dlpack(dlpack.capsule(owner, owner.ctypes.data, (2, 3), "float16", (1, 0)))
    del owner
    gc.collect()
    assert alive() is not None and tensor.dtype == torch.float16 and tensor.tolist() == [[0, 1, 2], [3, 4, 5]]
    del tensor
    gc.collect()
    assert alive() is None


def test_pytorchs_table_of_c_functions_describes_a_tensor_alike():
    x = torch.zeros(4, 6, dtype=torch.float16)[1:].T
    dlpack._exchange(torch.Tensor).describe(x, tensor := dlpack._Tensor())
    fast, plain = dlpack._view(x, tensor), dlpack.view(x.__dlpack__())
    assert (fast.pointer, fast.dtype, fast.shape, fast.strides) == (plain.pointer, "float16", (6, 3), [1, 6])
    assert dlpack.on_gpu(x, None) is None and dlpack.on_gpu(x.numpy(), None) is None


def test_a_negative_stride_that_was_divided_as_unsigned_is_restored():
    made = np.zeros((3, 5), np.float32)[::-1, ::-1].__dlpack__()
    assert dlpack.view(made).strides == [-5, -1]
    tensor = dlpack._Tensor.from_address(dlpack._contents(made, b"dltensor"))
    tensor.strides[0], tensor.strides[1] = (2**64 - 20) // 4, (2**64 - 4) // 4
    assert dlpack.view(made).strides == [-5, -1]
