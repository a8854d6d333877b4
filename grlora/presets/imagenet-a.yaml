extends: imagenet-r
set:
  data.source: imagenet-a
