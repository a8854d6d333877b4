# MiniImageNet, as in the GPM and IRGP papers: task-incremental.
set:
  method: irgp
  data: {source: mini-imagenet, tasks: 20, order: natural, validation: 0.02}
  model: {name: resnet18, image_size: 84, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
  train: {epochs: 200, lr: 0.1, batch_size: 64, schedule: plateau, patience: 5, lr_divisor: 3, min_lr: 1.0e-3}
  projector:
    epsilon: 0.985
    zeta: 0.95
    beta: 5
    # A shortcut follows its block's first convolution, and takes that one's count.
    images: [10, 10, 10, 10, 10, 10, 10, 10, 10, 50, 50, 50, 50, 100, 100, 100, 100, 100, 100, 100]
  augment.test_crop: null
  eval: {batch_size: 64, batch_norm: batch}
  replay.images: 500
