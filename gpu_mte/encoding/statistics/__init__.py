"""From evidence to numbers. A new statistic is a file here, and a line below."""

from gpu_mte.encoding.statistics import count, logit, mean, quantile, std, var
from gpu_mte.encoding.statistics.registry import register

register(mean.Mean)
register(count.Count, count.Frequency)
register(std.Std)
register(var.Var)
register(logit.Logit)
register(quantile.Quantile)
