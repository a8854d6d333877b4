# The GR-LoRA paper's protocol (its Appendix A).
set:
  data: {source: imagenet-r, tasks: 10}
  model: {name: vit_base_patch16_224.augreg_in21k, image_size: 224, mean: 0, std: 1}
  augment: {crop_scale: 0.05, crop_ratio: 1.3333333333, flip: true, test_crop: 0.875, test_interpolation: bicubic}
  train: {epochs: 50, lr: 5.0e-4, head_lr: 2.0e-3, batch_size: 64}
  routing.kind: exhaustive
methods:
  slca: # A rate that suits a LoRA would wreck the whole backbone.
    train: {lr: 1.0e-4, head_lr: 0.01}
