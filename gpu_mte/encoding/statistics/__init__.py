"""From evidence to numbers. A new statistic is a file here, and a line below."""

from gpu_mte.encoding.statistics import count, extremes, logit, mean, quantile, recency, std, var
from gpu_mte.encoding.statistics.registry import register

register(mean.Mean)
register(count.Count, count.Frequency)
register(recency.RecentCount, recency.SinceLast)
register(std.Std)
register(var.Var)
register(extremes.Min, extremes.Max)
register(logit.Logit)
register(quantile.Quantile)
