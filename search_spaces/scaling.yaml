question: How do accuracy, time and memory grow with tasks, backbone, images and workers?
timed: true # One run at a time, each in a fresh process.
seeds: [1993, 1996, 1997]
variants:
  tasks:
    data.tasks: [10, 20, 50]
  backbone:
    model.name:
      - vit_tiny_patch16_224.augreg_in21k_ft_in1k
      - vit_small_patch16_224.augreg_in21k_ft_in1k
      - vit_base_patch16_224.augreg_in21k
  images:
    data.train_per_class: [10, 25, 50]
  workers:
    workers: [1, 2]
when:
  small-net:
    variants:
      tasks:
        data.tasks: [5, 10, 20]
      images:
        data.train_per_class: [100, 200, 400]
      workers:
        workers: [1, 2]
  quick: # The digits have ten classes.
    seeds: [1993]
    variants:
      tasks:
        data.tasks: [2, 5, 10]
      backbone:
        model.name: [vit_tiny_patch16_224.augreg_in21k_ft_in1k, vit_small_patch16_224.augreg_in21k_ft_in1k]
      images:
        data.train_per_class: [10, 20, 40]
      workers:
        workers: [1, 2]
