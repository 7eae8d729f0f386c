/* Offers the runner to a TVM RPC server, as a module with one function from bytes to bytes. */
#include <stdlib.h>

#include "abi.h"
#include "runner.h"

TF_EXPORT int __tvm_ffi_step(void *self, const FfiAny *arguments, int32_t count, FfiAny *result) {
    (void)self;
    if (!TVMFFIBytesFromByteArray || !TVMFFIErrorSetRaisedFromCStr) return -1;
    if (count != 1 || arguments[0].type != FFI_BYTE_ARRAY_PTR) {
        TVMFFIErrorSetRaisedFromCStr("TypeError", "step takes one byte array");
        return -1;
    }
    const FfiByteArray *request = arguments[0].pointer;
    Writer reply = runner_step(request->data, request->size);
    int status = TVMFFIBytesFromByteArray(&(FfiByteArray){(const char *)reply.data, reply.size}, result);
    free(reply.data);
    return status;
}
