// The host's memory as the CPU's device: how much there is, and how malloc hands it out.
#pragma once

#include <cstdint>

namespace lockstep::cpu {

// The least of the machine's memory and swap, and this process's address-space limit.
uint64_t host_memory_bytes();

// Whether that much would be granted now, counting what heap/heap.h holds free.
bool can_allocate(uint64_t bytes);

// Of as many memory mappings as the kernel allows a process.
double share_of_mappings_used();

// Keeps freed memory, or a step would pay a page fault for every 4 KB of its temporaries. The
// plugin takes those from malloc, on threads of its own, whose arenas keep no block of over 64 MB.
// So if all programs are compiled, all threads share the first arena.
void keep_freed_memory(bool evaluates);

// Once that has been called, this asks for huge pages in whatever the heap has grown by. Recording
// follows pointers all over it, which is slow if each misses the TLB.
void follow_heap();

// Gives the pages of freed memory back to the system, this once.
void release_freed_memory();

}  // namespace lockstep::cpu
