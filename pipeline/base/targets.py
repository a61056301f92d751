"""The GPUs that kernels are compiled for, and what they can do."""

from dataclasses import dataclass

FIRST_WITH = {"bf16": 80, "fp8": 89}
"""The oldest architecture that has the instructions for a precision. All have those of the other precisions."""
_SHARED_KIB = {75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 110: 227, 120: 99, 121: 99}


@dataclass(frozen=True)
class Target:
    architectures: tuple[int, ...]
    """The compute capabilities, such as 90 for sm_90."""
    portable: bool = False
    """Whether kernels keep to the instructions that later architectures also have."""

    @property
    def wgmma(self) -> bool:
        """Tells whether the kernels that need sm_90a's wgmma and TMA are compiled in, beside the portable ones."""
        return 90 in self.architectures and not self.portable

    @property
    def only_wgmma(self) -> bool:
        """Tells whether those kernels can be relied on, as no other GPU will run the network."""
        return self.wgmma and self.architectures == (90,)

    @property
    def shared_memory_bytes(self) -> int:
        """Returns the most shared memory that a block can have on every one of the architectures."""
        return min(_SHARED_KIB.get(number, _SHARED_KIB[75]) for number in self.architectures) << 10

    def runs_on(self, architecture: int) -> bool:
        """Tells whether a GPU of this architecture can run kernels that were compiled for the target."""
        return any(built // 10 == architecture // 10 and built <= architecture for built in self.architectures)

    def __str__(self) -> str:
        return ", ".join(f"sm_{number}" for number in self.architectures)


DEFAULT_TARGET = Target((90,))
"""The target where the config names none, and the machine has no GPU."""
