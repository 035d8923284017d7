import os

# The reference backend's matrices are tiny, so more threads only spin against those of the kernels.
os.environ.setdefault("OMP_NUM_THREADS", "1")
