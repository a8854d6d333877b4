question: Which projector suits GR-LoRA, and which ζ, β and ε suit irgp?
preset: cifar100-mini
set: {eval.every: 0}
seeds: [1993, 1996, 1997]
variants:
  projector: {projector.kind: [drs, gpm, irgp]}
  ζ: {projector.kind: irgp, projector.zeta: [0.8, 0.9]}
  β: {projector.kind: irgp, projector.beta: [0.3, 1, 3]}
  ε: {projector.kind: irgp, projector.epsilon: [0.9, 0.95, 0.99]}
