question: How much do the LMS and GMS weights, and τ, matter?
space:
  lms.weight: [0, 0.5, 1, 2]
  # These change only the head, so all twelve pairs share each training.
  gms.weight: [0, 0.5, 1, 2]
  gms.tau: [0.01, 0.1, 1]
seeds: [1993, 1996, 1997]
when:
  quick:
    seeds: [1993, 1996]
