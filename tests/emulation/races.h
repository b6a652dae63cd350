// The interface through which grid.cpp drives the race detector.
#pragma once

void begin_race_detection();
// Sets the running thread, the number of barriers that its block has passed, and the top of its
// stack.
void set_current_thread(unsigned block, unsigned thread, unsigned barrier_count,
                        const void* stack_top);
// Returns a description of the launch's first race, or null.
const char* end_race_detection();
