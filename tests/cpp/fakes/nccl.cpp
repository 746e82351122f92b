// Stands in for NCCL and for the driver. What becomes of a collective depends on the number of ranks.

namespace {

constexpr int kEnds = 1;
constexpr int kFails = 2;  // Among more ranks it hangs.

int fate = 0;
int polls = 0;

}  // namespace

extern "C" {

int cuInit() { return 0; }
int cuDeviceGet() { return 0; }
int cuDevicePrimaryCtxRetain() { return 0; }
int cuCtxSetCurrent() { return 0; }
int cuStreamSynchronize() { return 0; }
int cuStreamQuery() { return ++polls > 3 && fate == kEnds ? 0 : 600; }

struct Id {
  char bytes[128];
};

int ncclGetUniqueId() { return 0; }
int ncclCommAbort() { return 0; }
int ncclGroupStart() { return 0; }
int ncclGroupEnd() { return 0; }
const char* ncclGetErrorString() { return "remote process exited or there was a network error"; }
const char* ncclGetLastError() { return "socketProgress: Connection closed by remote peer"; }

int ncclCommInitRank(void** /*communicator*/, int ranks, Id /*id*/, int /*rank*/) {
  fate = ranks;
  polls = 0;
  return 0;
}

int ncclCommGetAsyncError(void* /*communicator*/, int* status) {
  *status = polls > 3 && fate == kFails ? 6 : 0;
  return 0;
}
}
