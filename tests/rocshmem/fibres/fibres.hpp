// Runs a kernel with no GPU: each workgroup is a thread, and each of its lanes a fibre.
//
// The lanes of a wave run in lock step, as on AMD's GPUs: those furthest back in the program go
// first, so lanes that took different branches meet again after them. That needs the kernel built
// with `-O0 -fsanitize-coverage=trace-pc`, and `fibres.cc` without. With `-fsanitize=thread` too,
// only the kernel's own atomics and barriers order its lanes.
//
// FIBRES_WAVE is the number of lanes in a wave (default 8), and FIBRES_SEED varies the waves' turns.
#pragma once

namespace fibres {

unsigned workgroup_index();
unsigned workgroups();

}  // namespace fibres
