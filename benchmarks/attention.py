GPU_SUITES: dict = {}
CPU_SUITES: dict = {}
