"""What `agent.system` names, on Windows 10 and later.

WSL on the same machine has locks of its own. These things cannot be known here:

- What NVIDIA's driver spills into shared memory, and the memory of any other vendor's card.
- A process's pinned and swapped memory, and the host's swap.
- RPC traffic, which is counted at the Linux end if there is one.
- That a process is suspended, or that a worker has unread requests. Each shows as a stall of the server.
- Whether another process uses a card for compute. The desktop's programs may count as such.
- Which DLLs llama-perplexity loads, so its base file is made again in each run.
- Whether an attached worker is busy. Windows may refuse the connection, and the worker then reads as unreachable.
- A build's symbols, other than those that it exports.
"""
