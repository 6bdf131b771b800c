"""The parts of `Engine`: requests, their schedule, the memory that they share, and the compiled steps."""
