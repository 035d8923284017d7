# The models that the console offers. The first is the one to try first.
- ref: ibm-granite/granite-3.1-1b-a400m-instruct
  title: Granite 3.1 1B-A400M
  description: A small Mixture-of-Experts chat model from IBM. Each token uses 8 of its 32 experts.
  download_bytes: 2_670_000_000
- ref: HuggingFaceTB/SmolLM2-135M-Instruct
  title: SmolLM2 135M
  description: A tiny dense chat model. It arrives quickly, and shows that everything works.
  download_bytes: 271_000_000
