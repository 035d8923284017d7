# Any machine with no card that Moebox can use.
effect: Attention, experts and the cache all stay in RAM and run on the CPU.
