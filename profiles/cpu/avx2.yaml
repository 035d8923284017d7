# Intel since Haswell (2013), and AMD since Excavator (2015).
rank: 10
match:
  arch: x86_64
  flags: [avx2, fma, f16c]
isa: avx2
effect: Quantised weights are multiplied as they are stored, by 256-bit integer kernels.
