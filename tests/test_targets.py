from pipeline.base.targets import Target


def test_a_target_has_only_the_shared_memory_that_all_of_its_architectures_have():
    mixed = Target((80, 90))
    assert mixed.shared_memory_bytes == 163 << 10 and Target((86, 90)).shared_memory_bytes == 99 << 10


def test_wgmma_kernels_are_compiled_in_for_sm_90_unless_the_target_is_portable():
    assert Target((80, 90)).wgmma and not Target((90,), portable=True).wgmma and not Target((100,)).wgmma
