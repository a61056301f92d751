"""The parts of verification: samples, the CPU reference and simulation, comparison, and calibration."""
