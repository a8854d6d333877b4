extends: imagenet-r
set:
  data.source: cifar100
  train.epochs: 20
  augment: {test_crop: null, test_interpolation: bilinear}
