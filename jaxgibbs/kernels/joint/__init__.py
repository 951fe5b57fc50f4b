"""The joint block: a sequence of Gibbs updates with auxiliary sites, alternated with HMC on all their sites."""
