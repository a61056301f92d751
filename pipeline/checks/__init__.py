"""What verification is made of: samples, the CPU reference and simulation, and the comparison."""
