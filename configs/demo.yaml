# A toy model that needs no download. It plays `dreamserve demo`, and holds the pose for any other task.
model: demo
kv_blocks: 28
