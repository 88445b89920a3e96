// The calls of the CUDA runtime that this folder makes. No runtime is linked: the references are
// weak, and bind to the one that torch has loaded. So one build serves CUDA 12, CUDA 13 and a torch
// with no CUDA, where they are null.
#pragma once

#include <cuda_runtime_api.h>

#pragma weak cudaDeviceGetAttribute
#pragma weak cudaEventCreateWithFlags
#pragma weak cudaEventDestroy
#pragma weak cudaEventElapsedTime
#pragma weak cudaEventQuery
#pragma weak cudaEventRecord
#pragma weak cudaEventSynchronize
#pragma weak cudaFree
#pragma weak cudaFreeHost
#pragma weak cudaGetDriverEntryPointByVersion
#pragma weak cudaGetErrorString
#pragma weak cudaGetLastError
#pragma weak cudaHostAlloc
#pragma weak cudaMalloc
#pragma weak cudaMemcpyAsync
#pragma weak cudaSetDevice
#pragma weak cudaStreamCreateWithFlags
#pragma weak cudaStreamDestroy
#pragma weak cudaStreamIsCapturing
#pragma weak cudaStreamSynchronize
#pragma weak cudaStreamWaitEvent
