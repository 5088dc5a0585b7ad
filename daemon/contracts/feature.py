"""Contracts and verifications."""

from pinfold.daemon.contracts import authoring, submitting
from pinfold.daemon.contracts.conformance import ConformanceWorkflow
from pinfold.daemon.contracts.verification import VerificationWorkflow
from pinfold.daemon.features import Feature


class Contracts(Feature):
    routes = (authoring.routes, submitting.routes)
    workflows = (ConformanceWorkflow, VerificationWorkflow)
