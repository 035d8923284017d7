# Intel since Haswell (2013), and AMD since Excavator (2015).
rank: 10
match:
  arch: x86_64
  flags: [avx2, fma, f16c]
isa: avx2
effect: It multiplies quantised weights as they are stored, 256 bits at a time.
read_efficiency: 0.93
compute_efficiency: 0.6
core_read_gbps: 5
core_int8_gops: 80
