# Cascade Lake and Ice Lake.
rank: 30
match:
  arch: x86_64
  flags: [avx2, fma, f16c, avx512f, avx512bw, avx512vl, avx512dq, avx512_vnni]
isa: avx512
effect: It has AVX-512 with VNNI and no BF16 instructions, so BF16 weights are widened to F32 as they are read.
read_efficiency: 0.93
compute_efficiency: 0.6
core_read_gbps: 5
core_int8_gops: 150
