# The RTX 40 series and its server cards.
rank: 10
match: {least_capability: "8.9", most_capability: "8.9"}
images: [cuda12, cuda13]
reserve_mib: 768
read_efficiency: 0.7
compute_efficiency: 0.35
unknown_card: {memory_gbps: 190, tflops: 20}
cards:
  RTX 4060 Ti: {memory_gbps: 288, tflops: 44}
  RTX 4070: {memory_gbps: 504, tflops: 58}
  RTX 4080: {memory_gbps: 717, tflops: 97}
  RTX 4090: {memory_gbps: 1008, tflops: 165}
  RTX 4090 D: {memory_gbps: 1008, tflops: 147}
  L4: {memory_gbps: 300, tflops: 121}
  L20: {memory_gbps: 864, tflops: 119}
  L40: {memory_gbps: 864, tflops: 181}
  L40S: {memory_gbps: 864, tflops: 362}
