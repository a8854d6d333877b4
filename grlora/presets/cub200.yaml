extends: imagenet-r
set:
  data.source: cub200
  train.epochs: 20
