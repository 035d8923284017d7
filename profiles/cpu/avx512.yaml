# Skylake's Xeons.
rank: 20
match:
  arch: x86_64
  flags: [avx2, fma, f16c, avx512f, avx512bw, avx512vl, avx512dq]
isa: avx512
effect: It has AVX-512 with no VNNI and no BF16 instructions, so neither is used.
read_efficiency: 0.93
compute_efficiency: 0.6
core_read_gbps: 5
core_int8_gops: 100
