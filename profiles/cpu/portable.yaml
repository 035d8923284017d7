# Any CPU: the last resort.
rank: 0
match: {}
isa: portable
effect: The kernels are plain C++, which runs anywhere but is several times slower than tuned code.
read_efficiency: 0.25
compute_efficiency: 0.6
core_read_gbps: 4
core_int8_gops: 8
