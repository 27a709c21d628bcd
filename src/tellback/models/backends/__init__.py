"""The backends, which validate and load the harness's models, and their generation engines.

For vLLM, `vllm_sharing` decides which checkpoints can share an engine, and `workers.engine_pool`
decides when engines start, sleep and end. Each engine runs in a child process, where `vllm_loading`
switches between checkpoints and `vllm_engine` feeds it requests. Only `vllm_extension` uses vLLM's
internals, so check that module against each new version.

For servers, `server_engine` keeps many requests in flight, `server_requests` adapts and retries one
request, and `server_client` makes one HTTP exchange. `server_evidence` checks each reply before it
is cached, with the token counts of `server_probes`. `runner.server_check` compares a server with
the replies that a folder already has.
"""
