# The newest cards that the cuda12 image runs.
rank: 10
match: {least_capability: "9.0", most_capability: "9.0"}
images: [cuda12, cuda13]
reserve_mib: 1024
read_efficiency: 0.55
compute_efficiency: 0.3
unknown_card: {memory_gbps: 2000, tflops: 148}
cards:
  H20: {memory_gbps: 4000, tflops: 148}
  H100 PCIe: {memory_gbps: 2000, tflops: 756}
  H100 80GB HBM3: {memory_gbps: 3350, tflops: 989}
  H200: {memory_gbps: 4800, tflops: 989}
