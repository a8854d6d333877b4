# A slice of CIFAR-100 on ViT-Ti: large enough to tell methods apart, small enough for a laptop.
set:
  data: {source: cifar100, classes: 50, tasks: 10, train_per_class: 50, val_per_class: 20, test_per_class: 30}
methods:
  vit:
    model.image_size: 96
    augment: {crop_scale: 0.6, flip: true}
    lms.trains: head # As accurate here, and cheaper.
  small-net:
    model: {name: lenet, image_size: 32}
    train: {epochs: 20, lr: 0.01}
    projector.epsilon: 0.97
