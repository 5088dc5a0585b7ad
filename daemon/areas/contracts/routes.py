"""Contracts and verifications."""

from pinfold.daemon.areas.contracts import authoring, submitting
from pinfold.daemon.areas.contracts.conformance import ConformanceWorkflow
from pinfold.daemon.areas.contracts.verification import VerificationWorkflow
from pinfold.daemon.features import Feature


class Contracts(Feature):
    routes = (authoring.routes, submitting.routes)
    workflows = (ConformanceWorkflow, VerificationWorkflow)
