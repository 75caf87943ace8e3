# A small untrained model that needs no download. It holds the pose that it is sent.
model: demo
kv_blocks: 28
