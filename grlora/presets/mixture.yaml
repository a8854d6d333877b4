# The IRGP paper's seven data sets, one a task.
extends: mini-imagenet
set:
  data:
    source: mixture
    stream: datasets
    datasets: [cifar10, mnist, cifar100, svhn, fashion-mnist, facescrub, notmnist]
    validation: 0.05
  model.image_size: 32
  train.epochs: 100
  replay.images: 3000
  projector: {epsilon: 0.96, zeta: 0.9}
methods:
  gpm:
    projector.epsilon: 0.955
