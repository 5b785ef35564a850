#include "python/exit.h"

#include <pthread.h>
#include <unistd.h>

#include <chrono>
#include <thread>

#include "python/objects.h"

namespace rk::python {
namespace {

// The GIL protects these.
int all_calls = 0;
thread_local int own_calls = 0;  // more than one if a property of an argument calls ropekit
bool handlers_have_run = false;
bool exiting = false;
thread_local bool runs_exit = false;

void stop_if_exiting() {
  if (!exiting || runs_exit || own_calls > 0) return;
  PyEval_SaveThread();
  while (true) pause();
}

void wait_for_calls(void*) noexcept {
  if (!handlers_have_run) return;  // they were only cleared, as multiprocessing does in a child
  exiting = runs_exit = true;
  do {
    const nb::gil_scoped_release released;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  } while (all_calls > own_calls);
}

}  // namespace

ExitGuard::ExitGuard() {
  stop_if_exiting();
  ++all_calls;
  ++own_calls;
}

ExitGuard::~ExitGuard() {
  --all_calls;
  --own_calls;
  stop_if_exiting();
}

// Another handler may yet join a daemon thread, so ours must not stop any. atexit releases the
// handlers' arguments after the last of them has run, and the capsule's destructor does it then.
void register_exit_handler() {
  nb::module_::import_("atexit").attr("register")(
      nb::cpp_function([](nb::handle) { handlers_have_run = true; }),
      nb::capsule(&exiting, wait_for_calls));
  pthread_atfork(nullptr, nullptr, [] { all_calls = own_calls; });
}

}  // namespace rk::python
