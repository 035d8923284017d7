# No tensor cores. Only the P100 is fast in 16 bits, so the other cards' rates are for 32.
rank: 10
match: {least_capability: "6.0", most_capability: "6.2"}
images: [cuda12]
reserve_mib: 512
read_efficiency: 0.45
compute_efficiency: 0.4
unknown_card: {memory_gbps: 190, tflops: 4}
cards:
  P100-PCIE-16GB: {memory_gbps: 732, tflops: 18.7}
  P100-PCIE-12GB: {memory_gbps: 549, tflops: 18.7}
  P100-SXM2-16GB: {memory_gbps: 732, tflops: 21.2}
  P40: {memory_gbps: 346, tflops: 11.8}
  P4: {memory_gbps: 192, tflops: 5.5}
  GTX 1080 Ti: {memory_gbps: 484, tflops: 11.3}
  GTX 1080: {memory_gbps: 320, tflops: 8.9}
