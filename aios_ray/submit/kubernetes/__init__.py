"""Jobs as RayJobs, on the cluster that the Helm chart installs."""
