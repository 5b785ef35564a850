// Lets the interpreter exit while daemon threads are calling ropekit.
//
// Before Python 3.14, a thread that asks for the GIL during finalization is ended by unwinding its
// stack, and that aborts the process at the first C++ destructor on the way, ours or torch's. So
// once all atexit handlers have run, exit waits for the calls under way, and their threads stop.
#pragma once

namespace rk::python {

// Lives for as long as a call may give up the GIL. Make and destroy it with the GIL held.
class ExitGuard {
 public:
  ExitGuard();
  ~ExitGuard();
  ExitGuard(const ExitGuard&) = delete;
  ExitGuard& operator=(const ExitGuard&) = delete;
};

void register_exit_handler();

}  // namespace rk::python
