question: How do ζ, β and ε trade learning new tasks against keeping old ones?
# ζ and β act together, so they are crossed. ε is varied alone.
variants:
  relaxation:
    projector.zeta: [0.5, 0.8, 0.9]
    projector.beta: [0.1, 1, 10]
  frozen space:
    projector.epsilon: [0.9, 0.95, 0.99]
seeds: [1993, 1996, 1997]
when:
  vit:
    set: {projector.kind: irgp} # The only projector that reads ζ and β.
  small-net:
    set: {method: irgp}
  quick:
    seeds: [1993, 1996]
