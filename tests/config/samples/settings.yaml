# Wan2.2, two experts
fn: 2
threshold: 0.12
max_consecutive: null
mask: 6,2,2,1/1,3,3
forecast: taylor
secondary:
  warmup: 2
  max_consecutive: 20
