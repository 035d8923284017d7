# Any CPU: the last resort.
rank: 0
match: {}
isa: portable
effect: The kernels are plain C++, which runs anywhere but is several times slower than tuned code.
