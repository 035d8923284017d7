"""Pure sizes that the planner adds up and the backends take: pages, buffers, scratch and VRAM."""
