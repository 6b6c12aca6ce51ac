# Builds the test kernels and the example to run on fibres, under ThreadSanitizer. The tests run this.
# The virtual machine is too slow to, so `tools/test` does first.

# Where cargo has put the library.
BUILT ?= ../../target/debug
INCLUDE ?= ../../crates/openshmem/device/include
OUT ?= $(BUILT)/rocshmem-tests
# ThreadSanitizer does not model fences, and the compiler would warn of each.
SANITIZER ?= -g1 -fsanitize=thread -Wno-tsan
# A kernel of one thread needs no lock step, and may be optimised.
LOCK_STEP ?= -O0 -fsanitize-coverage=trace-pc
CASES ?= $(notdir $(basename $(wildcard kernels/*.cu)))

vpath %.cu kernels ../../examples
headers := $(shell find $(INCLUDE) fibres kernels -name '*.h*')
flags := -std=c++17 -Wall -Wextra -Werror -fno-omit-frame-pointer -DFERRYWIRE_CPU_KERNELS -I$(INCLUDE) -Ifibres

.PHONY: all suite
all: suite $(OUT)/moe
suite: $(OUT)/suite

$(OUT)/suite: $(CASES:%=$(OUT)/%.o)
$(OUT)/moe: $(OUT)/moe_kernels.o
$(OUT)/suite $(OUT)/moe: $(OUT)/fibres.o
	$(CXX) $(SANITIZER) $^ -o $@ -pthread -L$(BUILT) -lferrywire_openshmem

$(OUT)/fibres.o: fibres/fibres.cc $(headers) Makefile | $(OUT)
	$(CXX) $(flags) -O2 -c $< -o $@

$(OUT)/%.o: %.cu $(headers) Makefile | $(OUT)
	$(CXX) $(flags) $(LOCK_STEP) $(SANITIZER) -DTHREADS=16 -x c++ -c $< -o $@

$(OUT):
	mkdir -p $@
